"""What a run shows and leaves: progress, the record, status, reports and advice."""
