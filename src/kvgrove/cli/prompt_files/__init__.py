"""The files of `kvgrove generate` and `kvgrove score`: `formats` reads rows, `jobs` asks what each
wants of the model with the help of `settings` and `structures`, `continuations` adds what is to be
scored, and `outputs` writes the results and reads them back."""
