cleaning:
  max_dose: 10  # mg; anything higher is a slip of the keyboard
model:
  half_effect_dose: 2.0  # mg
bootstrap:
  resamples: 2000
  level: 0.95
plot:
  title: Largest effect at each site
  colour: teal
