"""The ServerApp. It imports torch inside `main`, so that a simulation starts Ray meanwhile."""

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fedekd_app.errors import FedeKDError
from fedekd_app.federation import notices
from fedekd_app.federation.startup import quick_imports

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    try:
        with quick_imports():
            from fedekd_app.federation.server.jobs import run_job

        run_job(grid, context.run_config)
    except (FedeKDError, OSError) as error:
        notices.say(f"{notices.FAILED}{error}")
        raise
    notices.say(notices.COMPLETED)
