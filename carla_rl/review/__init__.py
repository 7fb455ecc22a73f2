"""The review page: learning curves, episodes and videos of runs in a browser, served live or saved as report.html."""
