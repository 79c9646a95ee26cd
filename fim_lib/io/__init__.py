"""Files in and out: netCDF, exports, LaTeX, and channels from other tools."""
