"""What Keel tells a user about their cards and their logs. An attention call imports none of it."""
