"""The files of `kvgrove generate`: `formats` reads rows, `jobs` asks what each wants of the model
with the help of `settings`, and `outputs` writes the results and reads them back."""
