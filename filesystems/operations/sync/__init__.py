"""`sync`. Start at `passes`, which looks at both sides, has `plan` decide, and copies from the live `source`."""
