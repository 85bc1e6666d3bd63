"""Result files, statistics over sites and seeds, tables, figures and HTML."""
