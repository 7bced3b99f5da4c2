"""`finetune` and `evaluate`, where the two wings meet."""
