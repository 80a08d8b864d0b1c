#!/bin/bash
# Prints the path of SeaweedFS, the S3 server of the tests.
exec "$(dirname "$0")/conda-tool.sh" seaweedfs 4.18 weed
