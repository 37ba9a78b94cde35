"""The config `auto`: a short look at the env, and the settings that follow from it."""
