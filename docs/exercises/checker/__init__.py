"""What check.py is made of. It gives the answers away, so read it after the exercises."""
