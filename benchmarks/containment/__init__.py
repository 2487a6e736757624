"""Long runs that check that one bad tool or one greedy account cannot hurt the others."""
