version: v1
lint:
  use: [DEFAULT, COMMENTS]
breaking:
  use: [FILE]
