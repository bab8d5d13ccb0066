"""`python -m ragtune.host`, for the light distribution, which has no command line."""

import sys

from ragtune.errors import InputError, RagtuneError

if __name__ == "__main__":
    try:
        from ragtune.host.command import host

        host(prog_name="python -m ragtune.host")
    except ModuleNotFoundError as error:
        sys.exit(f"Error: {error.name} is missing: pip install 'ragtune-runtime[host]'")
    except (RagtuneError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
