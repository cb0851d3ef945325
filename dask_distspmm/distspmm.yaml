distspmm:
  # Whether da.matmul, @, da.dot and da.tensordot take over sparse products.
  rewrite: true
  # What travels between workers: whole tiles ("coarse") or needed rows ("fine").
  granularity: auto
