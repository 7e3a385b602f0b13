"""Triggers by which PostgreSQL itself notes who took each session, and who committed a step or a result in it.

A row is part of its writer's transaction, so only what was committed shows. Each replica's URL gives its name.
"""

import psycopg

_TRIGGERS = """
CREATE TABLE public.audit (
    kind text, session text, at float8 DEFAULT extract(epoch FROM clock_timestamp()),
    process text DEFAULT current_setting('audit.process'));
CREATE INDEX ON public.audit (session, at) WHERE kind = 'took';

-- A replica that writes another owner over its own name gives the session away.
CREATE FUNCTION public.took() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    IF NEW.owner <> OLD.owner AND current_setting('audit.process') = (
        SELECT process FROM public.audit WHERE kind = 'took' AND session = NEW.session ORDER BY at DESC LIMIT 1
    ) THEN
        INSERT INTO public.audit (kind, session, process) VALUES ('took', NEW.session, 'a successor');
    ELSIF NEW.owner IS NOT NULL AND (NEW.owner, NEW.epoch) IS DISTINCT FROM (OLD.owner, OLD.epoch) THEN
        INSERT INTO public.audit VALUES ('took', NEW.session);
    END IF;
    RETURN NULL;
END $$;
CREATE TRIGGER took AFTER INSERT OR UPDATE OF owner, epoch ON beamtree.sessions
    FOR EACH ROW EXECUTE FUNCTION public.took();

-- Any replica may accept a run, and a retry is accepted together with the entries that it keeps.
CREATE FUNCTION public.appended() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    INSERT INTO public.audit SELECT 'committed', session FROM beamtree.runs
    WHERE id = NEW.run AND accepted_at < extract(epoch FROM now());
    RETURN NULL;
END $$;
CREATE TRIGGER appended AFTER INSERT ON beamtree.entries FOR EACH ROW EXECUTE FUNCTION public.appended();

CREATE FUNCTION public.finished() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    INSERT INTO public.audit VALUES ('committed', NEW.session);
    RETURN NULL;
END $$;
CREATE TRIGGER finished AFTER UPDATE OF finished_at ON beamtree.runs FOR EACH ROW EXECUTE FUNCTION public.finished();
"""


def install(url):
    """The journal's tables must exist."""
    with psycopg.connect(url) as connection:
        connection.execute(_TRIGGERS)


def events(url):
    with psycopg.connect(url, row_factory=psycopg.rows.dict_row) as connection:
        return connection.execute("SELECT * FROM public.audit").fetchall()
