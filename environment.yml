name: fim-lib
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11
  - pip
  - make
  - pip:
      - -c constraints.txt
      - -e .[dev]
