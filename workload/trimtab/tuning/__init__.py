"""The workers' side of tuning: measure steps, and apply the settings that the operator chose."""
