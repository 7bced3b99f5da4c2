"""What is learned from rows. A task checks a row, makes batches and scores held-out rows; the run knows no more."""
