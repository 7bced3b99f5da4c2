"""Fine-tuning: `prepare` checks everything and makes a job, and `train` runs it on each rank."""
