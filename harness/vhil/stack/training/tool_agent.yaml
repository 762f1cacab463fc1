- name: scripted_call
  _target_: vhil.stack.training.tool_agent.ScriptedCallLoop
