"""A replication of the study of Ayers et al. (QJRMS 149, 2023), and an extension of it."""
