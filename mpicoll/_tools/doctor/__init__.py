"""``mpicoll doctor``: ``facts`` observes, ``checks`` judges, and ``examine`` runs the job."""
