# smol-agent, played by an agent that knows nothing of this package.
extends: smol-agent

env:
  agent: with_openai.py:solve
  # Or, for any of the four: {agent: null, command: [python, with_langgraph.py, "{prompt}"]}
