"""The seed paper's protocol: drafters compared under shared conditions."""
