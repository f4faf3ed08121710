"""From config.json to an `Architecture`. A family is data."""
