#!/bin/bash

# Written by clusterrun. The supervisor starts 2 copies of this command on one node:
#   python looping.py

cd @FOLDER@ || exit

export CLUSTERRUN_WORKDIR="$PWD"
cd @FOLDER@/run || exit
exec @PYTHON@ -E -m clusterrun.watchdog @FOLDER@/run
