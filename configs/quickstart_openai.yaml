# The quickstart, with an agent that is written for OpenAI's SDK.
defaults: [quickstart, _self_]
agent:
  path: ../examples/calculator/openai_agent.py:solve
gateway:
  enabled: true
run:
  dir: ../runs/quickstart_openai
