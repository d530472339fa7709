"""The intermediate representation (IR): its nodes, their builder and their printer."""
