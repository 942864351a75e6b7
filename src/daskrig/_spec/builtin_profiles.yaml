# Profiles that come with daskrig. A profile of the same name in any other file takes their place.
profiles:
  # The LSF cluster of the Janelia Research Campus, which grants 15 GB with each core.
  janelia:
    backend: lsf
    memory: 15GB
    walltime: 3h59m
    rate: 0.07
    scratch: /scratch/$USER
    cancel_args: [-d]
    dask:
      distributed.comm.timeouts.connect: 180s
      distributed.comm.timeouts.tcp: 360s
