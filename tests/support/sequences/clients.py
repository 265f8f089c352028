"""The two clients of a sequence. Both take a command in both its forms, and each uses its own."""

import nbdist
from support.sequences.oracle import Finding


class Refused(Finding):
    """A command ended with an error. Most of the time that is a finding."""


class NotebookClient:
    def __init__(self, stage, transcript):
        self._stage = stage
        self._transcript = transcript

    def do(self, magic, method=None):
        """Returns what the user is shown."""
        self._transcript.append(f"In: {magic.splitlines()[0]}")
        cell = self._stage.notebook.attempt(magic)
        self._transcript.append(cell.text)
        if cell.status != "ok":
            raise Refused(cell.text)
        return cell.text


class SessionClient:
    """A program that attaches when it first has something to do."""

    def __init__(self, pool_name, transcript):
        self._pool_name = pool_name
        self._transcript = transcript
        self._session = None

    def do(self, magic, method):
        self._transcript.append(f"The second client: {magic.splitlines()[0]}")
        try:
            self._session = self._session or nbdist.attach(self._pool_name, quiet=True)
            result = method(self._session)
        except (nbdist.OptionError, nbdist.DistributedError) as error:
            self._transcript.append(str(error))
            raise Refused(str(error)) from None
        text = result if isinstance(result, str) else ""
        self._transcript.append(text)
        return text

    def leave(self):
        if self._session:
            self._session.detach()
            self._session = None
