"""What is checked of users' code before anything runs, and the advice that they get."""
