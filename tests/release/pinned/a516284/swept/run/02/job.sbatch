#!/bin/bash

# Written by clusterrun. The supervisor starts 1 copy of this command on one node:
#   python counting.py

cd @FOLDER@ || exit

export CLUSTERRUN_WORKDIR="$PWD"
cd @FOLDER@/run/02 || exit
exec @PYTHON@ -E -m clusterrun.watchdog @FOLDER@/run/02
