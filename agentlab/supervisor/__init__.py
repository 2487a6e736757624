"""Actors, their mailbox, settlement, deadlines and limits."""
