"""What ``mpicoll doctor`` looks at: ``facts`` observes, ``checks`` judges, ``examine`` does both."""
