"""Whole models. A model's job has, for each device class, a task for each kernel and one for the model itself.

importing   reads an upload in a child process, `importer`, and stores its graph and weights
pieces      cuts what the child makes to the size of a row
variants    the graphs of an upload, by precision, calibration and texts
planning    has a board search a menu for the plan that keeps a quality
plans       the knobs that belong to no one kernel, and the graph that follows from them
job         the job's policy
tasks       gives a job its tasks
lengths     cuts lengths to the model's positions, and batches to the runtime's chunks
knobs       a model's schedule is its kernels' schedules, side by side
budget      shares the job's trials among the kernels
step        the policies of the model's own task, and of a kernel's
sharing     feeds the kernels' searches with their shares
checks      has their results checked and timed together
kept        what a kernel has already, and need not search for
accelerator the policies of a model whose layers share one accelerator's design
bundles     from checked assemblies to the file that users get
withdrawal  follows a kernel that is no longer trusted into the models that hold it
drawing     its calls as a graph
views       a model and its time by kernel, as the API shows them
"""
