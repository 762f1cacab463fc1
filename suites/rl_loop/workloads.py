from vhil.stack import context
from vhil.stack.training import launch
from vhil.stack.training.records import Plan, Run


def train(plan: Plan) -> Run:
    return launch.train(plan, context.current())
