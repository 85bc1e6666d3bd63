"""The ServerApp. It imports torch inside `main`, so that a simulation starts Ray meanwhile."""

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fedekd_app.errors import FedeKDError
from fedekd_app.federation import notices
from fedekd_app.federation.internals import end_with_the_cause
from fedekd_app.federation.notices import Event
from fedekd_app.federation.startup import quick_imports

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    end_with_the_cause()
    try:
        with quick_imports():
            from fedekd_app.federation.server.jobs import run_job

        run_job(grid, context.run_config)
    except (FedeKDError, OSError) as error:
        notices.fail(str(error))  # at once, since Flower tells of it only when Ray has stopped
        raise FedeKDError(str(error)) from error
    notices.say(Event("completed"))
