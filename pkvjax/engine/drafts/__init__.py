"""Speculation: guessing a sample's next tokens, so that one step of the model can draw several.

The model draws each token as it would without drafts, and goes on for as long as that is the token
that was guessed. So a drafter decides only how long a sample takes.
"""
