"""Many answers, one winner. Start at majority_vote.py."""
