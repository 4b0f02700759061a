defaults: [base, _self_]
algorithm:
  name: ../../examples/own_method/method.py:BestOfGroup
  loss: ../../examples/own_method/method.py:dft
  options: {margin: 0.1}
