"""Scripts that draw figures with the public API. They are not part of the installed package."""
