"""The `scaffold` command. Start at main.py, and then at a file in commands/.

options.py has the shared flags. models.py turns them into workers, and methods.py into controllers.
"""
