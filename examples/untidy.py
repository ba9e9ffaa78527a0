# The README has Black format this file.
print( 'tidy'  )
