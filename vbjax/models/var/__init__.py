"""The time-varying vector autoregression."""
