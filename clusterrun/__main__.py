"""`python -m clusterrun`, for where the `clusterrun` script is not on PATH."""

from clusterrun.cli.main import main
from clusterrun.interpreter import leave_out_the_working_directory

leave_out_the_working_directory()
main()
