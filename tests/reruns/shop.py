"""A shop whose agents charge customers, with a model that runs out of money when it is told to."""

from collections import Counter

from runtime import ToolContext, tool
from runtime.testing import ScriptedModel, fault, tool_call
from tests.support.agents import results_in, task_of


class Shop:
    """An agent charges the customers that its task names, one a reply. `broke` says which requests meet a 402."""

    def __init__(self, broke=lambda request: False):
        self.charged = []
        self.keys = []
        self.broke = broke
        self.answered = []
        self.model = ScriptedModel(self._respond)

        async def charge(customer: str, ctx: ToolContext) -> str:
            self.charged.append(customer)
            self.keys.append((ctx.run, ctx.call_id))
            return f"charged {customer}"

        self.charge = tool(charge)

    def pay_up(self):
        self.broke = lambda request: False
        self.answered.clear()

    @property
    def repeated(self):
        return [customer for customer, times in Counter(self.charged).items() if times > 1]

    def reply(self, request):
        return charge_next(request)

    def _respond(self, request):
        if self.broke(request):
            return fault("out_of_money")
        self.answered.append(request)
        return self.reply(request)


def charge_next(request):
    customers, done = task_of(request).split(), results_in(request)
    return tool_call("charge", customer=customers[len(done)]) if len(done) < len(customers) else "; ".join(done)


def before(customer):
    """Picks the request that would charge this customer."""
    return lambda request: task_of(request).split()[len(results_in(request)) :][:1] == [customer]


async def failed(rt, task, **options):
    run = await rt.submit(task, **options)
    assert (await run.result()).status != "completed"
    return run


async def entries(rt, run):
    return await rt._tree.services.journal.entries(run.id)


async def step_of(rt, run, sign, number=0):
    """The id of the step whose first entry is the one, of those with `sign` in them, that has this number."""
    places, found = Counter(), []
    for row in await entries(rt, run):
        if sign in row.data:
            found.append((row.seq, f"{row.task}:{places[row.task]}"))
        places[row.task] += 1
    return sorted(found)[number][1]


async def needs(run):
    """The run as it stands once it needs a person, or has ended."""
    async for _ in run.events(["approval_requested", "question_asked", "run_finished"], after=0):
        if (report := await run.report()).status != "running":
            return report
    return await run.report()
