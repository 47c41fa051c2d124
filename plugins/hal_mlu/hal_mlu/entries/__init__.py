"""Operations, by CNNL. Each kind is checked against a known answer before its first use."""
