# For repo2docker, which adds JupyterLab itself. postBuild installs nbdist.
channels:
  - conda-forge
dependencies:
  - python=3.12
  - pytorch-cpu=2.13.0 # pip's torch would bring several gigabytes of CUDA
  - matplotlib-base
  - nbclient
  - pip
