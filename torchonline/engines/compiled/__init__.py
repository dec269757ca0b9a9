"""The compiled back end: the traced rule as native code, called from native engine loops."""
