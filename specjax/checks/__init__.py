"""Is a drafter lossless, and why is its acceptance poor?"""
