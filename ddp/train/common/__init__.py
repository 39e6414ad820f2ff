"""What every part of the trainer uses: options, descriptions of the data, and the user's code."""
