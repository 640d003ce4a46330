version: v1
lint:
  use: [STANDARD, COMMENTS]
  # Both calls between daemons carry one signed envelope.
  ignore_only:
    RPC_REQUEST_RESPONSE_UNIQUE: [expertd/v1/peer.proto]
    RPC_REQUEST_STANDARD_NAME: [expertd/v1/peer.proto]
    RPC_RESPONSE_STANDARD_NAME: [expertd/v1/peer.proto]
breaking:
  use: [FILE, FIELD_NO_DELETE_UNLESS_NUMBER_RESERVED, FIELD_NO_DELETE_UNLESS_NAME_RESERVED]
  except: [FIELD_NO_DELETE]
  # Only daemons speak this one, and they send no names.
  ignore_only:
    FIELD_SAME_NAME: [expertd/v1/peer.proto]
    FIELD_SAME_JSON_NAME: [expertd/v1/peer.proto]
