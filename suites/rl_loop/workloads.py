from vhil.child import context
from vhil.child.training import launch
from vhil.child.training.records import Plan, Run


def train(plan: Plan) -> Run:
    return launch.train(plan, context.current())
