"""What users hold becomes checked arrays."""
